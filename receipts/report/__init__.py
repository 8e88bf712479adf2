"""Receipts as a page, a document, a spreadsheet or a picture."""
