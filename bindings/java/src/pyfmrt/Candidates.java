package pyfmrt;

import static java.lang.foreign.ValueLayout.JAVA_DOUBLE;
import static java.lang.foreign.ValueLayout.JAVA_LONG;

import java.lang.foreign.Arena;
import java.lang.foreign.MemorySegment;
import java.util.List;

/** Rows that are prepared for auctions. Threads may share them, and they stay right through every later version. */
public final class Candidates implements AutoCloseable {
    private final Arena owner = Arena.ofShared();
    private final MemorySegment model;
    private final MemorySegment handle;
    private final long count;

    Candidates(MemorySegment model, MemorySegment place, long count) {
        this.model = model;
        this.handle = Library.owned(place, owner, Library.FREE_CANDIDATES);
        this.count = count;
    }

    /** Every candidate's score in this context. A field that a candidate names hides the context's value. */
    public double[] score(List<Value> context) {
        try (Arena arena = Arena.ofConfined()) {
            return score(arena, context, MemorySegment.NULL, count);
        }
    }

    /** The scores of the candidates at these indices. */
    public double[] score(List<Value> context, int[] indices) {
        try (Arena arena = Arena.ofConfined()) {
            MemorySegment select = arena.allocate(JAVA_LONG, indices.length + 1L); // never NULL, which selects all
            for (int i = 0; i < indices.length; i++) {
                select.setAtIndex(JAVA_LONG, i, indices[i]);
            }
            return score(arena, context, select, indices.length);
        }
    }

    private double[] score(Arena arena, List<Value> context, MemorySegment select, long selected) {
        Value[] given = Library.copyOf(context);
        long size = given.length;
        MemorySegment values = Library.pack(arena, given);
        MemorySegment scores = arena.allocate(JAVA_DOUBLE, selected);
        Library.check(arena, error -> (int) Library.SCORE_CANDIDATES.invokeExact(
                model, values, size, handle, select, selected, scores, error));
        return scores.toArray(JAVA_DOUBLE);
    }

    /** Frees the candidates. Closing them during an auction, or using them later, throws IllegalStateException. */
    @Override
    public void close() {
        if (owner.scope().isAlive()) {
            owner.close();
        }
    }
}
