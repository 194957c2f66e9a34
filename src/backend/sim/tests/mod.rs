//! Tests that drive the `Device` trait directly.
