"""Rounding one weight so that its products with sample inputs change little."""
