//! Arrays of floats as Lua userdata: `array.full(n, x)`, `array.of { ... }`, `a + b`, `a * b`, `#a`,
//! `a[i]` and `a:free()`.

use std::rc::Rc;

use gpugc::cudarc::driver::{CudaFunction, LaunchConfig};
use gpugc::cudarc::nvrtc::Ptx;
use gpugc::{Array, Runtime, Stream};
use mlua::{Error, ExternalResult, Lua, MetaMethod, UserData, UserDataMethods, UserDataRef};

struct Kernels {
    fill: CudaFunction,
    combine: CudaFunction,
}

struct Device {
    rt: Runtime,
    stream: Stream,
    /// `None` where the host does the work.
    kernels: Option<Kernels>,
}

impl Device {
    fn full(&self, len: usize, value: f32) -> gpugc::Result<Array<f32>> {
        let array = self.rt.alloc(len, &self.stream)?;
        let (mut to, n) = (array.overwrite(&self.stream)?, len as u64);
        match &self.kernels {
            // SAFETY: these are the kernel's parameters, and it writes `n` elements.
            Some(Kernels { fill, .. }) => unsafe {
                self.stream.launch(fill).arg(&mut to).arg(&n).arg(&value).run(grid(n))?
            },
            None => to.host()?.fill(value),
        }
        Ok(array)
    }

    /// The two have the same length.
    fn combine(&self, a: &Array<f32>, b: &Array<f32>, multiply: bool) -> gpugc::Result<Array<f32>> {
        let array = self.rt.alloc(a.len(), &self.stream)?;
        let (mut to, a, b) = self.stream.guards((array.overwriting(), a.reading(), b.reading()))?;
        if let Some(Kernels { combine, .. }) = &self.kernels {
            let (n, multiply) = (to.len() as u64, i32::from(multiply));
            // SAFETY: these are the kernel's parameters, and it touches `n` elements of each.
            unsafe {
                self.stream
                    .launch(combine)
                    .arg(&mut to)
                    .arg(&n)
                    .arg(&a)
                    .arg(&b)
                    .arg(&multiply)
                    .run(grid(n))?
            };
        } else {
            for ((to, a), b) in to.host()?.iter_mut().zip(a.host()?).zip(b.host()?) {
                *to = if multiply { a * b } else { a + b };
            }
        }
        Ok(array)
    }
}

fn grid(n: u64) -> LaunchConfig {
    LaunchConfig::for_num_elems(n.clamp(1, 1 << 22) as u32)
}

/// Lua drops this when it collects the userdata, and the array goes to the nursery.
struct LuaArray {
    array: Array<f32>,
    device: Rc<Device>,
}

impl LuaArray {
    fn new(device: &Rc<Device>, made: gpugc::Result<Array<f32>>) -> mlua::Result<Self> {
        Ok(Self { array: made.into_lua_err()?, device: Rc::clone(device) })
    }

    fn combine(&self, other: &Self, multiply: bool) -> mlua::Result<Self> {
        let (a, b) = (&self.array, &other.array);
        if a.len() != b.len() {
            return Err(Error::runtime(format!(
                "the arrays have {} and {} elements",
                a.len(),
                b.len()
            )));
        }
        Self::new(&self.device, self.device.combine(a, b, multiply))
    }
}

impl UserData for LuaArray {
    fn add_methods<M: UserDataMethods<Self>>(methods: &mut M) {
        methods.add_meta_method(MetaMethod::Add, |_, a, b: UserDataRef<Self>| a.combine(&b, false));
        methods.add_meta_method(MetaMethod::Mul, |_, a, b: UserDataRef<Self>| a.combine(&b, true));
        methods.add_meta_method(MetaMethod::Len, |_, a, ()| Ok(a.array.len()));
        methods.add_meta_method(MetaMethod::Index, |_, a, index: usize| {
            let element = a.array.slice(index.wrapping_sub(1)..index);
            let element =
                element.map_err(|_| Error::runtime(format!("the array has no element {index}")))?;
            Ok(element.to_vec(&a.device.stream).into_lua_err()?[0])
        });
        methods.add_method("free", |_, a, ()| {
            a.array.discard();
            Ok(())
        });
    }
}

/// Adds the global `array`.
pub(crate) fn register(lua: &Lua, rt: &Runtime) -> mlua::Result<()> {
    let kernels = rt.cuda().ok().map(|context| {
        let module = context.load_module(Ptx::from_src(include_str!("kernels.ptx")))?;
        let fill = module.load_function("fill")?;
        module.load_function("combine").map(|combine| Kernels { fill, combine })
    });
    let (stream, kernels) = (rt.stream().into_lua_err()?, kernels.transpose().into_lua_err()?);
    let device = Rc::new(Device { rt: rt.clone(), stream, kernels });
    let (table, same) = (lua.create_table()?, Rc::clone(&device));
    table.set(
        "full",
        lua.create_function(move |_, (len, value)| LuaArray::new(&same, same.full(len, value)))?,
    )?;
    table.set(
        "of",
        lua.create_function(move |_, values| LuaArray::new(&device, device.rt.array(values)))?,
    )?;
    lua.globals().set("array", table)
}
