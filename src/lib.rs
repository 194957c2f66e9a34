//! gpugc
