"""Boxes, crop windows, frame buffers and the track table, shared by all higher layers."""
