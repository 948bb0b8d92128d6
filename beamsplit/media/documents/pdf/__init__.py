"""Reads and draws PDFs with PDFium. Only the worker process may import these modules."""
