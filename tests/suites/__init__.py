"""Promises that hold on every engine. A test module subclasses them and gives the fixtures."""
