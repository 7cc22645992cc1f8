"""The checks of the page, by subject. `page_browser.py` runs them."""
