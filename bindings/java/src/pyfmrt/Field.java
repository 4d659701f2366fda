package pyfmrt;

import java.nio.charset.StandardCharsets;

/** Stands for a name in one model, also if the field arrives in a later version. */
public final class Field {
    private final int handle;

    Field(int handle) {
        this.handle = handle;
    }

    /** A value as it stands in a file. Null and empty text are missing values. */
    public Value text(String text) {
        return new Value(handle, 1, text == null ? null : text.getBytes(StandardCharsets.UTF_8), Double.NaN);
    }

    /** A numeric value. NaN is a missing value. */
    public Value number(double number) {
        return new Value(handle, 1, null, number);
    }
}
