//! The language's arrays: a managed array of bytes, and an element type known at run time.
//!
//! Arrays are values, yet clones and views share storage. So an update writes in place only when
//! [`Array::is_unique`] says that nothing else could notice, and otherwise makes a new array.

use std::ops::Range;

use gpugc::{Array, Trace};

use crate::device::{Device, Operand};
use crate::element::{Element, Number, Op, Type, with_type};
use crate::error::Fallible;
use crate::value::Value;

/// A longer array prints only its two ends.
const MAX_SHOWN: usize = 20;

#[derive(Clone, Trace)]
pub(crate) struct Vector {
    #[trace(skip)]
    pub(crate) ty: Type,
    pub(crate) bytes: Array<u8>,
}

impl Vector {
    pub(crate) fn new<T: Element>(array: Array<T>) -> Fallible<Self> {
        i32::try_from(array.len()).map_err(|_| "an array's length must fit in an i32")?;
        Ok(Self { ty: T::TYPE, bytes: array.cast()? })
    }

    /// In the widest of the numbers' types. They stay on the host until a kernel needs them.
    pub(crate) fn literal(device: &Device, numbers: &[Number]) -> Fallible<Self> {
        let ty = numbers.iter().map(|number| number.ty).max().unwrap_or(Type::I32);
        with_type!(ty, T => {
            Self::new(device.rt.array(numbers.iter().map(|number| number.get::<T>()).collect())?)
        })
    }

    /// A new array of `op` of the operands' elements.
    pub(crate) fn map(
        device: &Device,
        (ty, len): (Type, usize),
        op: Op,
        [left, right]: [&Value; 2],
    ) -> Fallible<Self> {
        with_type!(ty, T => {
            let operands = [operand::<T>(left, len)?, operand(right, len)?];
            Self::new(device.map(op, operands, len)?)
        })
    }

    pub(crate) fn len(&self) -> usize {
        self.bytes.len() / with_type!(self.ty, T => size_of::<T>())
    }

    pub(crate) fn view(&self, range: Range<usize>) -> Fallible<Self> {
        with_type!(self.ty, T => Self::new(self.bytes.cast::<T>()?.slice(range)?))
    }

    /// The range of one element.
    pub(crate) fn place(&self, index: usize) -> Fallible<Range<usize>> {
        let len = self.len();
        if index >= len {
            return Err(format!("index {index} is outside an array of {len} elements").into());
        }
        Ok(index..index + 1)
    }

    /// Waits for the work on the array.
    pub(crate) fn download(&self, device: &Device) -> Fallible<Vec<Number>> {
        with_type!(self.ty, T => {
            let elements = self.bytes.cast::<T>()?.to_vec(&device.stream)?;
            Ok(elements.into_iter().map(Number::from).collect())
        })
    }

    pub(crate) fn convert(&self, device: &Device, ty: Type) -> Fallible<Self> {
        if ty == self.ty {
            return Ok(self.clone());
        }
        with_type!(self.ty, T => {
            with_type!(ty, U => Self::new(device.convert::<T, U>(&self.bytes.cast()?)?))
        })
    }

    pub(crate) fn reduce(&self, device: &Device, op: Op) -> Fallible<Option<Number>> {
        with_type!(self.ty, T => Ok(device.reduce::<T>(op, self.bytes.cast()?)?.map(Number::from)))
    }

    /// `self[range] op= right`. A failure leaves the elements as they were.
    pub(crate) fn update(
        &mut self,
        device: &Device,
        range: Range<usize>,
        op: Op,
        right: &Value,
    ) -> Fallible<()> {
        with_type!(self.ty, T => {
            let right = operand::<T>(right, self.view(range.clone())?.len())?;
            if !self.bytes.is_unique() {
                let copy = device.rt.alloc(self.bytes.len(), &device.stream)?;
                copy.copy_from_array(&self.bytes, &device.stream)?;
                self.bytes = copy;
            }
            Ok(device.update(&self.bytes.cast()?.slice(range)?, op, &right)?)
        })
    }

    pub(crate) fn free(&self) {
        self.bytes.unsafe_free();
    }

    pub(crate) fn show(&self, device: &Device) -> Fallible<String> {
        let list = |range| -> Fallible<String> {
            let numbers = self.view(range)?.download(device)?;
            Ok(numbers.iter().map(Number::to_string).collect::<Vec<_>>().join(", "))
        };
        let (ty, len) = (self.ty, self.len());
        Ok(if len <= MAX_SHOWN {
            format!("{ty}[{}]", list(0..len)?)
        } else {
            format!("{ty}[{}, ..., {}] ({len} elements)", list(0..3)?, list(len - 3..len)?)
        })
    }
}

/// `left = left op right`, for numbers and arrays. A failure leaves `left` as it was.
pub(crate) fn combine(device: &Device, left: &mut Value, op: Op, right: &Value) -> Fallible<()> {
    if let Value::Array(array) = left
        && array.bytes.is_unique()
    {
        return array.update(device, 0..array.len(), op, right);
    }
    *left = match (&*left, right) {
        (Value::Array(array), _) | (_, Value::Array(array)) => {
            Value::Array(Vector::map(device, (array.ty, array.len()), op, [left, right])?)
        }
        _ => Value::Number(left.number()?.apply(op, right.number()?)),
    };
    Ok(())
}

/// Checks that a value can be combined with `len` elements of type `T`.
fn operand<T: Element>(value: &Value, len: usize) -> Fallible<Operand<T>> {
    match value {
        // A float would lose its fraction unnoticed in an array of integers.
        Value::Number(number) if number.ty == Type::I32 || T::TYPE != Type::I32 => {
            Ok(Operand::Scalar(number.get()))
        }
        Value::Array(array) if array.len() != len => {
            Err(format!("the lengths differ: {len} and {}", array.len()).into())
        }
        Value::Array(array) if array.ty == T::TYPE => Ok(Operand::Array(array.bytes.cast()?)),
        _ => Err(format!("cannot combine an {} array with {}", T::TYPE, value.describe()).into()),
    }
}
