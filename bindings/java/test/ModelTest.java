import java.io.IOException;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.ArrayList;
import java.util.List;
import java.util.concurrent.CompletableFuture;
import java.util.concurrent.atomic.AtomicBoolean;
import java.util.regex.Matcher;
import java.util.regex.Pattern;
import pyfmrt.Candidates;
import pyfmrt.Field;
import pyfmrt.Model;
import pyfmrt.PyfmrtException;
import pyfmrt.PyfmrtException.Code;
import pyfmrt.Value;

/** Its arguments are the folder of sample models and an empty folder. It needs no test framework. */
public final class ModelTest {
    private static final Pattern MODEL = Pattern.compile("\"model\": \"(.+?)\"");
    private static final Pattern FLAT_VECTOR = Pattern.compile("\"row\": \\{([^{\\[\\\\]*?)}.*\"score\": ([-+.e\\d]+)");
    private static final Pattern MEMBER = Pattern.compile("\"(.+?)\": (?:\"(.*?)\"|([-+.e\\d]+)|null)");

    private ModelTest() {}

    public static void main(String[] arguments) throws IOException {
        Path models = Path.of(arguments[0]);
        rowsAndAuctionsMatchTheTestVectors(models);
        numberedRows(models);
        errorsHaveACodeAndACause(models);
        aThreadScoresThroughARefresh(models.resolve("stored/feed"), Path.of(arguments[1]));
        System.out.println("The Java tests passed");
    }

    private static void expect(boolean holds, Object what) {
        if (!holds) {
            throw new AssertionError(what);
        }
    }

    private static void rowsAndAuctionsMatchTheTestVectors(Path models) throws IOException {
        Path file = null;
        int checked = 0;
        for (String line : Files.readAllLines(models.resolve("vectors.json"))) {
            Matcher named = MODEL.matcher(line);
            Matcher vector = FLAT_VECTOR.matcher(line);
            if (named.find()) {
                file = models.resolve(named.group(1));
            } else if (vector.find() && MEMBER.matcher(vector.group(1)).find()) {
                checkVector(file, vector.group(1), Double.parseDouble(vector.group(2)));
                checked++;
            }
        }
        expect(checked >= 20, checked);
    }

    private static void checkVector(Path file, String members, double score) {
        try (Model model = Model.open(file)) {
            List<Value> row = new ArrayList<>();
            for (Matcher member = MEMBER.matcher(members); member.find();) {
                Field field = model.field(member.group(1));
                String number = member.group(3);
                row.add(number == null ? field.text(member.group(2)) : field.number(Double.parseDouble(number)));
            }
            expect(Math.abs(model.score(row) - score) <= 1e-6, members);
            List<Value> context = row.subList(1, row.size());
            try (Candidates ads = model.prepare(List.of(List.of(row.get(0).weighted(0)), row.subList(0, 1)))) {
                expect(Math.abs(ads.score(context)[1] - score) <= 1e-6, members);
                expect(Math.abs(ads.score(context, new int[] {1})[0] - score) <= 1e-6, members);
                expect(ads.score(context, new int[0]).length == 0, members);
            }
        }
    }

    private static void expectRefusal(Runnable call, Code code, String cause) {
        try {
            call.run();
        } catch (PyfmrtException error) {
            expect(error.code() == code && error.getMessage().contains(cause), error);
            return;
        } catch (IllegalStateException closed) {
            expect(code == null, closed);
            return;
        }
        throw new AssertionError("not refused: " + cause);
    }

    private static void numberedRows(Path models) {
        try (Model model = Model.open(models.resolve("deepfm-private.fmrt"))) {
            Value first = Value.numbered(0, 1, 0.5f);
            Value second = Value.numbered(0, -1, 2);
            Field field = model.field("item");
            Value largest = field.text("18446744073709551615");
            double score = model.score(List.of(field.text("1").weighted(0.5f), largest.weighted(2)));
            expect(Math.abs(model.score(List.of(first, second)) - score) <= 1e-6, score);
            expect(model.score(List.of(second)) != score, score);
            try (Candidates ads = model.prepare(List.of(List.of(second)))) {
                expect(Math.abs(ads.score(List.of(first))[0] - score) <= 1e-6, score);
            }
        }
    }

    private static void errorsHaveACodeAndACause(Path models) {
        expectRefusal(() -> Model.open(models.resolve("absent.fmrt")), Code.CANNOT_READ, "absent.fmrt");
        expectRefusal(() -> Model.open(models.resolve("vectors.json")), Code.BAD_FILE, "not a pyfmrt model");
        Model model = Model.open(models.resolve("ffm.fmrt"));
        List<Value> row = List.of(model.field("bid").text("\u5b89\u3044"));
        expectRefusal(() -> model.score(row), Code.BAD_VALUE, "\"\u5b89\u3044\" is not a number");
        try (Candidates ads = model.prepare(List.of(List.of()))) {
            expectRefusal(() -> ads.score(List.of(), new int[] {-1}), Code.BAD_ARGUMENT, "there are 1 candidates");
            model.close();
            expectRefusal(() -> ads.score(List.of()), null, "closed");
        }
    }

    private static void aThreadScoresThroughARefresh(Path stored, Path feed) throws IOException {
        Files.copy(stored.resolve("snapshot-000000000001.fmrt"), feed.resolve("snapshot-000000000001.fmrt"));
        try (Model model = Model.open(feed)) {
            List<Value> row = List.of(model.field("device").text("device-0"));
            double before = model.score(row);
            AtomicBoolean refreshed = new AtomicBoolean();
            CompletableFuture<Double> last = CompletableFuture.supplyAsync(() -> {
                while (!refreshed.get()) {
                    model.score(row);
                }
                return model.score(row);
            });
            Files.copy(stored.resolve("delta-000000000002.delta"), feed.resolve("delta-000000000002.delta"));
            long version = model.refresh();
            refreshed.set(true);
            expect(last.join() != before && version == 2, version);
        }
    }
}
