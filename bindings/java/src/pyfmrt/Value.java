package pyfmrt;

/** One field's value in a row. Repeat the field for several tokens, or for the numbers of a vector. */
public final class Value {
    final int field;
    final float weight;
    final byte[] text;
    final double number;

    Value(int field, float weight, byte[] text, double number) {
        this.field = field;
        this.weight = weight;
        this.text = text;
        this.number = number;
    }

    /**
     * {@code field:id:value} in a row of libffm, libFM or xLearn. For {@code id:value}, the field is 0. The id is
     * unsigned. A row is numbered throughout or not at all. In an auction, numbered values join the context's.
     */
    public static Value numbered(int field, long id, float value) {
        if (field < 0 || field == Integer.MAX_VALUE) {
            throw new IllegalArgumentException("not a field number: " + field);
        }
        Field numbered = new Field(-2 - field); // PYFMRT_NUMBERED
        return (id >>> 53 == 0 ? numbered.number(id) : numbered.text(Long.toUnsignedString(id))).weighted(value);
    }

    /** The same value with another weight than 1. */
    public Value weighted(float newWeight) {
        return new Value(field, newWeight, text, number);
    }
}
