"""The stored session: its transitions, the one way to change it, its lease, its entries and its queries."""
