"""An order book that finalizes a fill only on a successful receipt."""
