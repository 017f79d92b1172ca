"""What reads or writes a sharded model's weights outside its step: files, adapters and sampling."""
