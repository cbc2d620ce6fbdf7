"""One finding a file: a fault that stays finite, and is reported while training goes on."""
