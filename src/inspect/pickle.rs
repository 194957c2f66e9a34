//! The four kinds of value that a snapshot needs, in Python's pickle protocol 2. They take eight
//! opcodes, none of which runs code; a pickle crate would add a big-integer library to every user.

pub(super) enum Value<'a> {
    Int(u64),
    Str(&'a str),
    List(Vec<Value<'a>>),
    Dict(Vec<(&'a str, Value<'a>)>),
}

impl Value<'_> {
    pub(super) fn pickle(&self) -> Vec<u8> {
        let mut bytes = b"\x80\x02".to_vec();
        self.write(&mut bytes);
        bytes.push(b'.');
        bytes
    }

    fn write(&self, to: &mut Vec<u8>) {
        match self {
            // LONG1, with a ninth byte to keep the sign positive.
            Self::Int(number) => {
                to.extend(b"\x8a\x09".iter().chain(&number.to_le_bytes()).chain(&[0]))
            }
            Self::Str(text) => {
                let text = if u32::try_from(text.len()).is_ok() { text } else { "(too long)" };
                to.extend(
                    b"X".iter().chain(&(text.len() as u32).to_le_bytes()).chain(text.as_bytes()),
                );
            }
            Self::List(items) => {
                to.extend(b"](");
                items.iter().for_each(|item| item.write(to));
                to.push(b'e');
            }
            Self::Dict(entries) => {
                to.extend(b"}(");
                for (key, value) in entries {
                    Self::Str(key).write(to);
                    value.write(to);
                }
                to.push(b'u');
            }
        }
    }
}

#[test]
fn the_bytes_are_those_that_python_reads() {
    let value = Value::Dict(vec![("é", Value::List(vec![Value::Int(u64::MAX)]))]);
    let expected = b"\x80\x02}(X\x02\0\0\0\xc3\xa9](\x8a\x09\xff\xff\xff\xff\xff\xff\xff\xff\0eu.";
    assert_eq!(value.pickle(), expected);
}
