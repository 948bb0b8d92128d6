"""Reads the request fields that several of OpenAI's APIs share."""
