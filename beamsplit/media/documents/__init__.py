"""Reads PDFs and text files, and renders a PDF's pages as images."""
