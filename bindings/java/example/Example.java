import java.io.IOException;
import java.net.URI;
import java.net.http.HttpClient;
import java.net.http.HttpRequest;
import java.net.http.HttpResponse;
import java.nio.file.Path;
import java.time.Duration;
import java.util.Arrays;
import java.util.List;
import pyfmrt.Candidates;
import pyfmrt.Field;
import pyfmrt.Model;

/**
 * Scores a row and an auction with the model file or feed that is its argument. With the URL of a
 * {@code pyfmrt serve --state} as a second argument, it also reports an impression and its click.
 */
public final class Example {
    private Example() {}

    public static void main(String[] arguments) throws IOException, InterruptedException {
        try (Model model = Model.open(Path.of(arguments[0]))) {
            Field site = model.field("site");
            Field bid = model.field("bid");
            Field ad = model.field("ad");
            long version = model.refresh();
            double score = model.score(List.of(site.text("site-0"), bid.number(0.32), ad.text("ad-3")));
            System.out.println(score);

            try (Candidates ads = model.prepare(List.of(List.of(ad.text("ad-3")), List.of(ad.text("ad-6"))))) {
                System.out.println(Arrays.toString(ads.score(List.of(site.text("site-0"), bid.number(0.32)))));
            }

            if (arguments.length > 1) {
                String id = quoted("java-1");
                String row = "{\"site\": %s, \"bid\": %s, \"ad\": %s}"
                        .formatted(quoted("site-0"), 0.32, quoted("ad-3"));
                send(arguments[1], """
                        {"events": [{"type": "impression", "id": %s, "row": %s, "score": %s, "version": %s},
                                    {"type": "click", "id": %s}]}""".formatted(id, row, score, version, id));
            }
        }
    }

    /** The JDK has no JSON writer. A request's text must be escaped, here or by the library that you use. */
    private static String quoted(String text) {
        StringBuilder json = new StringBuilder("\"");
        for (char c : text.toCharArray()) {
            json.append(c < ' ' || c == '"' || c == '\\' ? "\\u%04x".formatted((int) c) : String.valueOf(c));
        }
        return json.append('"').toString();
    }

    /** A bidder sends events in batches, off the request path, and again after a 503. */
    private static void send(String server, String events) throws IOException, InterruptedException {
        HttpRequest.Builder request = HttpRequest.newBuilder(URI.create(server + "/v1/events"))
                .timeout(Duration.ofSeconds(30))
                .header("Content-Type", "application/json")
                .POST(HttpRequest.BodyPublishers.ofString(events));
        String token = System.getenv("PYFMRT_TOKEN");
        if (token != null) {
            request.header("Authorization", "Bearer " + token);
        }
        try (HttpClient client = HttpClient.newBuilder().version(HttpClient.Version.HTTP_1_1).build()) {
            HttpResponse<String> response = client.send(request.build(), HttpResponse.BodyHandlers.ofString());
            if (response.statusCode() != 200) {
                throw new IOException(response.statusCode() + ": " + response.body());
            }
        }
    }
}
