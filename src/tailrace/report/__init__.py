"""`tailrace report`: run directories as one page. Python reads the logs, and the scripts in `page/` draw them."""
