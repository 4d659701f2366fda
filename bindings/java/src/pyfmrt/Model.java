package pyfmrt;

import static java.lang.foreign.ValueLayout.ADDRESS;
import static java.lang.foreign.ValueLayout.JAVA_DOUBLE;
import static java.lang.foreign.ValueLayout.JAVA_LONG;

import java.lang.foreign.Arena;
import java.lang.foreign.MemorySegment;
import java.nio.file.Path;
import java.util.ArrayList;
import java.util.List;

/** A model file, or a feed of versions. Any number of threads may share one. Calls throw {@link PyfmrtException}. */
public final class Model implements AutoCloseable {
    private final Arena owner = Arena.ofShared();
    private final MemorySegment handle;

    private Model(MemorySegment place) {
        handle = Library.owned(place, owner, Library.CLOSE);
    }

    /** Reads a model file, or the newest sound version in a feed's folder. */
    public static Model open(Path fileOrFeed) {
        try (Arena arena = Arena.ofConfined()) {
            MemorySegment path = arena.allocateFrom(fileOrFeed.toAbsolutePath().toString());
            MemorySegment place = arena.allocate(ADDRESS);
            Library.check(arena, error -> (int) Library.OPEN.invokeExact(path, place, error));
            return new Model(place);
        }
    }

    /** Moves to the newest version while others score, and returns its number. */
    public long refresh() {
        try (Arena arena = Arena.ofConfined()) {
            MemorySegment version = arena.allocate(JAVA_LONG);
            Library.check(arena, error -> (int) Library.REFRESH.invokeExact(handle, version, error));
            return version.get(JAVA_LONG, 0);
        }
    }

    /** Looks a name up. Do so once, and not for each row. */
    public Field field(String name) {
        try (Arena arena = Arena.ofConfined()) {
            MemorySegment text = arena.allocateFrom(name);
            int number = name.indexOf(0) >= 0
                    ? -1 : Library.invoke(unused -> (int) Library.FIELD.invokeExact(handle, text), MemorySegment.NULL);
            if (number < 0) {
                throw new IllegalArgumentException("the name is not valid, or there are too many: " + name);
            }
            return new Field(number);
        }
    }

    /** The row's click probability, or its regression value. */
    public double score(List<Value> row) {
        try (Arena arena = Arena.ofConfined()) {
            Value[] given = Library.copyOf(row);
            long count = given.length;
            MemorySegment values = Library.pack(arena, given);
            MemorySegment score = arena.allocate(JAVA_DOUBLE);
            Library.check(arena, error -> (int) Library.SCORE.invokeExact(handle, values, count, score, error));
            return score.get(JAVA_DOUBLE, 0);
        }
    }

    /** Encodes candidates for auctions. The caller must close the result. */
    public Candidates prepare(List<? extends List<Value>> rows) {
        try (Arena arena = Arena.ofConfined()) {
            long count = rows.size();
            MemorySegment starts = arena.allocate(JAVA_LONG, count + 1);
            List<Value> all = new ArrayList<>();
            long done = 0;
            for (List<Value> row : rows) {
                all.addAll(row);
                starts.setAtIndex(JAVA_LONG, ++done, all.size());
            }
            MemorySegment values = Library.pack(arena, Library.copyOf(all));
            MemorySegment place = arena.allocate(ADDRESS);
            Library.check(
                    arena, error -> (int) Library.PREPARE.invokeExact(handle, values, starts, count, place, error));
            return new Candidates(handle, place, count);
        }
    }

    /** Frees the model. Closing it during another call, or using it later, throws IllegalStateException. */
    @Override
    public void close() {
        if (owner.scope().isAlive()) {
            owner.close();
        }
    }
}
