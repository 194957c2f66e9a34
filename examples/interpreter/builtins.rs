//! The functions that every program starts with.

use crate::element::{Number, Op, Type};
use crate::error::Fallible;
use crate::eval::Interpreter;
use crate::value::{Env, Value};
use crate::vector::{self, Vector};

pub(crate) struct Builtin {
    name: &'static str,
    pub(crate) call: fn(&mut Interpreter, &mut [Value]) -> Fallible<Value>,
}

static BUILTINS: [Builtin; 11] = [
    Builtin { name: "print", call: print },
    Builtin { name: "len", call: len },
    Builtin { name: "iota", call: iota },
    Builtin { name: "zeros", call: zeros },
    Builtin { name: "fill", call: fill },
    Builtin { name: "sum", call: sum },
    Builtin { name: "min", call: |vm, arguments| extreme(vm, arguments, Op::Min) },
    Builtin { name: "max", call: |vm, arguments| extreme(vm, arguments, Op::Max) },
    Builtin { name: "i32", call: |vm, arguments| convert(vm, arguments, Type::I32) },
    Builtin { name: "f32", call: |vm, arguments| convert(vm, arguments, Type::F32) },
    Builtin { name: "f64", call: |vm, arguments| convert(vm, arguments, Type::F64) },
];

pub(crate) fn define_all(env: &Env) {
    for builtin in &BUILTINS {
        env.define(builtin.name, Value::Builtin(builtin));
    }
    env.define("nil", Value::Nil);
    env.define("inf", Value::Number(f64::INFINITY.into()));
    env.define("nan", Value::Number(f64::NAN.into()));
}

pub(crate) fn wrong_count(expected: usize, given: usize) -> String {
    let plural = if expected == 1 { "" } else { "s" };
    format!("expected {expected} argument{plural}, found {given}")
}

fn exactly<const N: usize>(arguments: &[Value]) -> Fallible<&[Value; N]> {
    Ok(arguments.try_into().map_err(|_| wrong_count(N, arguments.len()))?)
}

pub(crate) fn print(vm: &mut Interpreter, values: &mut [Value]) -> Fallible<Value> {
    let show = |value: &Value| match value {
        Value::Nil => Ok("nil".into()),
        Value::Number(number) => Ok(number.to_string()),
        Value::Text(text) => Ok(text.to_string()),
        Value::Array(array) => array.show(&vm.device),
        Value::Builtin(builtin) => Ok(format!("fn {}", builtin.name)),
        Value::Function(lambda, _) => Ok(format!("fn({})", lambda.parameters.join(", "))),
    };
    let words = values.iter().map(show).collect::<Fallible<Vec<_>>>()?;
    writeln!(vm.out, "{}", words.join(" "))?;
    Ok(Value::Nil)
}

fn len(_: &mut Interpreter, arguments: &mut [Value]) -> Fallible<Value> {
    let [array] = exactly(arguments)?;
    Ok(i32::try_from(array.array()?.len())?.into())
}

fn iota(vm: &mut Interpreter, arguments: &mut [Value]) -> Fallible<Value> {
    let [len] = exactly(arguments)?;
    Vector::new(vm.device.iota(len.count()?)?).map(Value::Array)
}

fn zeros(vm: &mut Interpreter, arguments: &mut [Value]) -> Fallible<Value> {
    let [len] = exactly(arguments)?;
    Vector::new(vm.device.rt.zeros::<f64>(len.count()?, &vm.device.stream)?).map(Value::Array)
}

fn fill(vm: &mut Interpreter, arguments: &mut [Value]) -> Fallible<Value> {
    let [len, value] = exactly(arguments)?;
    let shape = (value.number()?.ty, len.count()?);
    Vector::map(&vm.device, shape, Op::Assign, [value, value]).map(Value::Array)
}

fn sum(vm: &mut Interpreter, arguments: &mut [Value]) -> Fallible<Value> {
    let [array] = exactly(arguments)?;
    let array = array.array()?;
    let total = array.reduce(&vm.device, Op::Add)?;
    Ok(Value::Number(total.unwrap_or(Number::from(0).convert(array.ty))))
}

/// Of one array's elements, or of two values element by element.
fn extreme(vm: &mut Interpreter, arguments: &mut [Value], op: Op) -> Fallible<Value> {
    match arguments {
        [array] => {
            let found = array.array()?.reduce(&vm.device, op)?;
            Ok(Value::Number(found.ok_or("an empty array has no minimum or maximum")?))
        }
        [left, right] => vector::combine(&vm.device, left, op, right).map(|()| left.clone()),
        _ => Err(format!("expected 1 or 2 arguments, found {}", arguments.len()).into()),
    }
}

fn convert(vm: &mut Interpreter, arguments: &mut [Value], ty: Type) -> Fallible<Value> {
    match exactly(arguments)? {
        [Value::Number(number)] => Ok(Value::Number(number.convert(ty))),
        [Value::Array(array)] => array.convert(&vm.device, ty).map(Value::Array),
        [other] => other.mismatch("a number or an array"),
    }
}
