"""Reads PDFs, Office files, TIFF scans and text files, and draws their pages and pictures."""
