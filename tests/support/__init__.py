"""Oracles and inputs that the tests share. No expected value here comes from mixprec."""
