import java.nio.file.Path;
import java.util.Arrays;
import java.util.List;
import pyfmrt.Candidates;
import pyfmrt.Field;
import pyfmrt.Model;

/** Scores a row and an auction with the model file or feed that is its argument. */
public final class Example {
    private Example() {}

    public static void main(String[] arguments) {
        try (Model model = Model.open(Path.of(arguments[0]))) {
            Field site = model.field("site");
            Field bid = model.field("bid");
            Field ad = model.field("ad");
            System.out.println(model.score(List.of(site.text("site-0"), bid.number(0.32), ad.text("ad-3"))));

            try (Candidates ads = model.prepare(List.of(List.of(ad.text("ad-3")), List.of(ad.text("ad-6"))))) {
                System.out.println(Arrays.toString(ads.score(List.of(site.text("site-0"), bid.number(0.32)))));
            }
        }
    }
}
