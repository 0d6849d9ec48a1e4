"""Who is calling, what their tenant may use, and the record of what it did use."""
