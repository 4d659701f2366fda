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

    /** The same value with another weight than 1. */
    public Value weighted(float newWeight) {
        return new Value(field, newWeight, text, number);
    }
}
