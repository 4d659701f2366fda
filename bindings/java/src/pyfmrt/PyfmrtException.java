package pyfmrt;

/** A call that the library refused. The model serves on. */
public final class PyfmrtException extends RuntimeException {
    private static final long serialVersionUID = 1;

    /** The codes of pyfmrt.h, in their order. */
    public enum Code { BAD_ARGUMENT, BAD_VALUE, BAD_FILE, CANNOT_READ, NO_MEMORY }

    private final Code code;

    PyfmrtException(int code, String message) {
        super(message);
        this.code = Code.values()[code - 1];
    }

    public Code code() {
        return code;
    }
}
