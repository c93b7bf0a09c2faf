"""The operations as functions, and the operators behind them."""
