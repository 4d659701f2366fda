package pyfmrt;

import static java.lang.foreign.ValueLayout.ADDRESS;
import static java.lang.foreign.ValueLayout.JAVA_BYTE;
import static java.lang.foreign.ValueLayout.JAVA_DOUBLE;
import static java.lang.foreign.ValueLayout.JAVA_FLOAT;
import static java.lang.foreign.ValueLayout.JAVA_INT;
import static java.lang.foreign.ValueLayout.JAVA_LONG;

import java.lang.foreign.Arena;
import java.lang.foreign.FunctionDescriptor;
import java.lang.foreign.Linker;
import java.lang.foreign.MemoryLayout;
import java.lang.foreign.MemorySegment;
import java.lang.foreign.SymbolLookup;
import java.lang.invoke.MethodHandle;
import java.util.List;

/** The functions and structs of pyfmrt.h. The property pyfmrt.library may give the library's path. */
@SuppressWarnings("restricted")
final class Library {
    private static final long VALUE_BYTES = 32;
    private static final long ERROR_BYTES = 256;
    private static final SymbolLookup SYMBOLS =
            SymbolLookup.libraryLookup(System.getProperty("pyfmrt.library", "libpyfmrt.so.0"), Arena.global());

    static final MethodHandle OPEN = function("open", ADDRESS, ADDRESS, ADDRESS);
    static final MethodHandle REFRESH = function("refresh", ADDRESS, ADDRESS, ADDRESS);
    static final MethodHandle FIELD = function("field", ADDRESS, ADDRESS);
    static final MethodHandle SCORE = function("score", ADDRESS, ADDRESS, JAVA_LONG, ADDRESS, ADDRESS);
    static final MethodHandle PREPARE = function("prepare", ADDRESS, ADDRESS, ADDRESS, JAVA_LONG, ADDRESS, ADDRESS);
    static final MethodHandle SCORE_CANDIDATES =
            function("score_candidates", ADDRESS, ADDRESS, JAVA_LONG, ADDRESS, ADDRESS, JAVA_LONG, ADDRESS, ADDRESS);
    static final MethodHandle FREE_CANDIDATES = link("free_candidates", FunctionDescriptor.ofVoid(ADDRESS));
    static final MethodHandle CLOSE = link("close", FunctionDescriptor.ofVoid(ADDRESS));

    /** A call into the library, given the place for its error. */
    interface Call {
        int run(MemorySegment error) throws Throwable;
    }

    private Library() {}

    private static MethodHandle link(String name, FunctionDescriptor descriptor) {
        return Linker.nativeLinker().downcallHandle(SYMBOLS.find("pyfmrt_" + name).orElseThrow(), descriptor);
    }

    private static MethodHandle function(String name, MemoryLayout... arguments) {
        return link(name, FunctionDescriptor.of(JAVA_INT, arguments));
    }

    static int invoke(Call call, MemorySegment error) {
        try {
            return call.run(error);
        } catch (RuntimeException | Error unchecked) {
            throw unchecked;
        } catch (Throwable impossible) {
            throw new AssertionError(impossible);
        }
    }

    static void check(Arena arena, Call call) {
        MemorySegment error = arena.allocate(ERROR_BYTES);
        int code = invoke(call, error);
        if (code != 0) {
            throw new PyfmrtException(code, error.getString(0));
        }
    }

    /** The pointer at this place. Closing the owner frees it, and no call can use it from then on. */
    static MemorySegment owned(MemorySegment place, Arena owner, MethodHandle free) {
        return place.get(ADDRESS, 0).reinterpret(owner, pointer -> invoke(unused -> {
            free.invokeExact(pointer);
            return 0;
        }, MemorySegment.NULL));
    }

    /** An array of pyfmrt_value, followed by the texts that they point to. */
    static MemorySegment pack(Arena arena, Value[] values) {
        long textAt = values.length * VALUE_BYTES;
        long size = textAt;
        for (Value value : values) {
            size += value.text == null ? 0 : value.text.length;
        }
        MemorySegment memory = arena.allocate(size, 8);
        long at = 0;
        for (Value value : values) {
            memory.set(JAVA_INT, at, value.field);
            memory.set(JAVA_FLOAT, at + 4, value.weight);
            memory.set(JAVA_LONG, at + 8, value.text == null ? 0 : memory.address() + textAt);
            memory.set(JAVA_DOUBLE, at + 24, value.number);
            if (value.text != null) {
                memory.set(JAVA_LONG, at + 16, value.text.length);
                MemorySegment.copy(value.text, 0, memory, JAVA_BYTE, textAt, value.text.length);
                textAt += value.text.length;
            }
            at += VALUE_BYTES;
        }
        return memory;
    }

    static Value[] copyOf(List<Value> values) {
        return values.toArray(new Value[0]);
    }
}
