"""Ray sessions, and the execution of batch stages and training loops on them."""
