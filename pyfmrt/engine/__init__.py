"""One row or one auction, scored or learned."""
