//! Reads files that the tests build byte by byte.
