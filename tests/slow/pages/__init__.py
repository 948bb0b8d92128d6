"""The pages in a real browser, with no Ray behind them."""
