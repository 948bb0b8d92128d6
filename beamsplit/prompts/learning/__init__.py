"""Learns how a model writes its replies by rendering its chat template with probe conversations."""
