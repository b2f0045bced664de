"""The bundled suite: a declaration and an oracle for each family of routines."""
