//! The element types and their arithmetic, which kernels.cu repeats for the GPU.
//!
//! Every operation is total, since a kernel cannot raise an error. Processors disagree on the sign
//! and payload of a NaN, so no operation looks at either.

use std::fmt;

use gpugc::bytemuck::Pod;
use gpugc::cudarc::driver::DeviceRepr;

/// From narrowest to widest.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Type {
    I32,
    F32,
    F64,
}

impl Type {
    pub(crate) const ALL: [Self; 3] = [Self::I32, Self::F32, Self::F64];
}

impl fmt::Display for Type {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(["i32", "f32", "f64"][*self as usize])
    }
}

/// Evaluates `$body` with `$T` as the Rust type of a [`Type`].
#[rustfmt::skip]
macro_rules! with_type {
    ($ty:expr, $T:ident => $body:expr) => {
        match $ty {
            Type::I32 => { type $T = i32; $body }
            Type::F32 => { type $T = f32; $body }
            Type::F64 => { type $T = f64; $body }
        }
    };
}
pub(crate) use with_type;

/// In the order of `Op` in kernels.cu.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Op {
    Add,
    Sub,
    Mul,
    Div,
    Rem,
    Min,
    Max,
    Eq,
    Ne,
    Lt,
    Le,
    Gt,
    Ge,
    /// Gives its right operand.
    Assign,
}

pub(crate) trait Element:
    Pod + DeviceRepr + Send + Sync + PartialOrd + From<u8> + Into<f64>
{
    const TYPE: Type;

    /// Rounds to the nearest float. For `i32` it truncates and saturates, and NaN gives 0.
    fn narrow(value: f64) -> Self;

    fn apply(op: Op, a: Self, b: Self) -> Self;
}

#[inline]
fn compare_or_assign<T: Element>(op: Op, a: T, b: T) -> T {
    T::from(u8::from(match op {
        Op::Eq => a == b,
        Op::Ne => a != b,
        Op::Lt => a < b,
        Op::Le => a <= b,
        Op::Gt => a > b,
        Op::Ge => a >= b,
        _ => return b,
    }))
}

impl Element for i32 {
    const TYPE: Type = Type::I32;

    fn narrow(value: f64) -> Self {
        value as Self
    }

    #[inline]
    fn apply(op: Op, a: Self, b: Self) -> Self {
        match op {
            Op::Add => a.wrapping_add(b),
            Op::Sub => a.wrapping_sub(b),
            Op::Mul => a.wrapping_mul(b),
            Op::Div if b == 0 => 0,
            Op::Div => a.wrapping_div(b),
            Op::Rem if b == 0 => a,
            Op::Rem => a.wrapping_rem(b),
            Op::Min => a.min(b),
            Op::Max => a.max(b),
            _ => compare_or_assign(op, a, b),
        }
    }
}

macro_rules! float {
    ($float:ty, $ty:expr) => {
        impl Element for $float {
            const TYPE: Type = $ty;

            fn narrow(value: f64) -> Self {
                value as Self
            }

            #[inline]
            fn apply(op: Op, a: Self, b: Self) -> Self {
                match op {
                    Op::Add => a + b,
                    Op::Sub => a - b,
                    Op::Mul => a * b,
                    Op::Div => a / b,
                    Op::Rem => a % b,
                    Op::Min if a.is_nan() || a < b || (a == b && a.is_sign_negative()) => a,
                    Op::Max if a.is_nan() || a > b || (a == b && b.is_sign_negative()) => a,
                    Op::Min | Op::Max => b,
                    _ => compare_or_assign(op, a, b),
                }
            }
        }
    };
}
float!(f32, Type::F32);
float!(f64, Type::F64);

/// A scalar of any element type: an `f64` holds them all exactly.
#[derive(Clone, Copy)]
pub(crate) struct Number {
    pub(crate) ty: Type,
    value: f64,
}

impl<T: Element> From<T> for Number {
    fn from(value: T) -> Self {
        Self { ty: T::TYPE, value: value.into() }
    }
}

impl Number {
    pub(crate) fn get<T: Element>(self) -> T {
        T::narrow(self.value)
    }

    pub(crate) fn convert(self, ty: Type) -> Self {
        with_type!(ty, T => self.get::<T>().into())
    }

    /// Works in the wider of the two types. A comparison gives an `i32`.
    pub(crate) fn apply(self, op: Op, other: Self) -> Self {
        let result: Self =
            with_type!(self.ty.max(other.ty), T => T::apply(op, self.get(), other.get()).into());
        match op {
            Op::Eq | Op::Ne | Op::Lt | Op::Le | Op::Gt | Op::Ge => result.convert(Type::I32),
            _ => result,
        }
    }
}

/// The shortest digits that identify the value, so equal text means equal bits.
impl fmt::Display for Number {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        with_type!(self.ty, T => write!(f, "{:?}", self.get::<T>()))
    }
}
