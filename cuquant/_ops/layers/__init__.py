"""What a language model's step needs beside plain products and attention."""
