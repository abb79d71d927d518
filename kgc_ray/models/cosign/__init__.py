"""COSIGN: paths around a query are collected, filtered and organized, and T5 generates the answer."""
