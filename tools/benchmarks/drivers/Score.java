import java.io.IOException;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.ArrayList;
import java.util.Arrays;
import java.util.List;
import java.util.function.IntConsumer;
import java.util.stream.IntStream;
import pyfmrt.Candidates;
import pyfmrt.Field;
import pyfmrt.Model;
import pyfmrt.Value;

/** The work of score.c, from Java. */
public final class Score {
    private static final int CONTEXT = 30;
    private static final int ADS = 500;

    private Score() {}

    private static double fastest(int count, IntConsumer call) {
        long best = Long.MAX_VALUE;
        for (int pass = 0; pass < 12; pass++) {
            long start = System.nanoTime();
            IntStream.range(0, count).forEach(call);
            best = Math.min(best, System.nanoTime() - start);
        }
        return best / 1e3 / count;
    }

    private static List<Value> row(Field[] fields, String[] cells, int first, int end) {
        List<Value> row = new ArrayList<>(end - first);
        for (int i = first; i < end; i++) {
            row.add(fields[i].text(cells[i + 1]));
        }
        return row;
    }

    public static void main(String[] arguments) throws IOException {
        List<String[]> lines = Files.readAllLines(Path.of(arguments[1])).stream().map(s -> s.split(",", -1)).toList();
        Model model = Model.open(Path.of(arguments[0]));
        Field[] fields = Arrays.stream(lines.get(0)).skip(1).map(model::field).toArray(Field[]::new);
        Candidates ads = model.prepare(
                lines.stream().skip(1).limit(ADS).map(cells -> row(fields, cells, CONTEXT, fields.length)).toList());
        System.out.println(fastest(lines.size() - 1, i -> model.score(row(fields, lines.get(i + 1), 0, fields.length))));
        System.out.println(fastest(ADS, i -> ads.score(row(fields, lines.get(i + 1), 0, CONTEXT))));
    }
}
