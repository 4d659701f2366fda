include "../rows/_tokens.pxd"
include "../engine/_forward.pxd"
