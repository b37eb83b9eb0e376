"""Covariances of label-preserving nuisance, and their estimators."""

__all__: list[str] = []
