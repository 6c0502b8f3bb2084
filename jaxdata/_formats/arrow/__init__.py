"""Formats that hold Arrow columns: Parquet, Arrow IPC and Hugging Face folders."""
