//! Part of gpugc.
