"""The reducers of `log_classification` and `log_regression`. Definitions are scikit-learn's."""
