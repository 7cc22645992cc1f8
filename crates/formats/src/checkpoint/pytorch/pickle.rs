//! Reads a pickle as data. Nothing is imported or called: a call is only recorded, and only if it names
//! one of the few things of which a saved state dictionary is made.
//!
//! Invariant: objects refer to each other by index, so neither nesting nor a cycle can recurse.

use std::collections::HashMap;

use super::PytorchFault;
use crate::checkpoint::Element;
use crate::little_endian;

/// Counts objects and references to them, of which a tensor takes about 25.
const MAX_OBJECTS: usize = 4 << 20;

/// An object's place in a [`Pickle`].
pub type ObjectId = u32;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Global {
    OrderedDict,
    /// Takes a storage, an offset, a shape and strides, and perhaps a type as its seventh argument.
    Tensor,
    /// Takes a tensor.
    Parameter,
    /// Takes a shape.
    Size,
    /// A class of storages, or a `torch.dtype`.
    Element(Element),
}

pub enum PickleObject<'a> {
    /// `None`, a float or an integer too large to matter.
    Other,
    Integer(i64),
    Text(&'a [u8]),
    /// A tuple or a list.
    Sequence(Vec<ObjectId>),
    /// Keys and values by turns.
    Dictionary(Vec<ObjectId>),
    Global(Global),
    /// A tensor's arguments.
    Tensor(ObjectId),
    /// A reference to bytes outside the pickle.
    Persistent(ObjectId),
}

fn global(module: &[u8], name: &[u8]) -> Result<Global, PytorchFault> {
    use Element::*;
    let module = String::from_utf8_lossy(module);
    let name = String::from_utf8_lossy(name);
    Ok(match (&*module, &*name) {
        ("collections", "OrderedDict") => Global::OrderedDict,
        ("torch._utils", "_rebuild_tensor" | "_rebuild_tensor_v2" | "_rebuild_tensor_v3") => Global::Tensor,
        ("torch._utils", "_rebuild_parameter" | "_rebuild_parameter_with_state") => Global::Parameter,
        ("torch", "Size") => Global::Size,
        ("torch", "DoubleStorage") => Global::Element(F64),
        ("torch", "FloatStorage") => Global::Element(F32),
        ("torch", "HalfStorage") => Global::Element(F16),
        ("torch", "BFloat16Storage") => Global::Element(BF16),
        ("torch", "LongStorage") => Global::Element(I64),
        ("torch", "IntStorage") => Global::Element(I32),
        ("torch", "ShortStorage") => Global::Element(I16),
        ("torch", "CharStorage") => Global::Element(I8),
        ("torch", "ByteStorage") | ("torch.storage", "UntypedStorage") => Global::Element(U8),
        ("torch", "BoolStorage") => Global::Element(Bool),
        ("torch", "float8_e4m3fn") => Global::Element(E4M3),
        ("torch", "float8_e5m2") => Global::Element(E5M2),
        ("torch", "float8_e8m0fnu") => Global::Element(E8M0),
        ("torch", "uint16") => Global::Element(U16),
        ("torch", "uint32") => Global::Element(U32),
        _ => {
            let name: String = format!("{module}.{name}").escape_debug().take(200).collect();
            return Err(PytorchFault::Unsupported(format!(
                "loading it would run `{name}`, and hf2q runs no code from a file"
            )));
        }
    })
}

pub fn damaged() -> PytorchFault {
    PytorchFault::Damaged("its pickle is damaged".into())
}

#[derive(Default)]
pub struct Pickle<'a> {
    objects: Vec<PickleObject<'a>>,
    stack: Vec<ObjectId>,
    marks: Vec<usize>,
    memo: HashMap<u64, ObjectId>,
    rest: &'a [u8],
}

impl<'a> Pickle<'a> {
    /// For one pickle, or several in a row.
    pub fn new(bytes: &'a [u8]) -> Pickle<'a> {
        Pickle { rest: bytes, ..Pickle::default() }
    }

    pub fn unread(&self) -> usize {
        self.rest.len()
    }

    pub fn get(&self, id: ObjectId) -> &PickleObject<'a> {
        &self.objects[id as usize]
    }

    pub fn sequence(&self, id: ObjectId) -> Result<&[ObjectId], PytorchFault> {
        if let PickleObject::Sequence(items) = self.get(id) { Ok(items) } else { Err(damaged()) }
    }

    /// Reads the next pickle, and gives its object.
    pub fn load(&mut self) -> Result<ObjectId, PytorchFault> {
        self.memo.clear();
        while self.objects.len() + self.stack.len() + self.marks.len() + self.memo.len() < MAX_OBJECTS {
            match self.take(1)?[0] {
                b'.' => return self.pop(),
                opcode => self.step(opcode)?,
            }
        }
        Err(PytorchFault::Unsupported(format!("its pickle has more than {MAX_OBJECTS} objects")))
    }

    fn step(&mut self, opcode: u8) -> Result<(), PytorchFault> {
        let object = match opcode {
            0x80 => return self.take(1).map(drop), // PROTO
            0x95 => return self.take(8).map(drop), // FRAME
            b'(' => {
                self.marks.push(self.stack.len());
                return Ok(());
            }
            b'q' | b'r' | 0x94 => return self.remember(opcode),
            b'h' | b'j' => {
                let key = self.number(if opcode == b'h' { 1 } else { 4 })?;
                self.stack.push(*self.memo.get(&key).ok_or_else(damaged)?);
                return Ok(());
            }
            b'a' | b's' | b'e' | b'u' => return self.extend(opcode),
            // BUILD sets attributes, such as a state dictionary's `_metadata`.
            b'b' => return self.pop().map(drop),
            b'R' => return self.call(),

            b'N' => PickleObject::Other,
            b'G' => self.take(8).map(|_| PickleObject::Other)?,
            0x88 | 0x89 => PickleObject::Integer((opcode == 0x88).into()),
            b'K' => PickleObject::Integer(self.number(1)? as i64),
            b'M' => PickleObject::Integer(self.number(2)? as i64),
            b'J' => PickleObject::Integer((self.number(4)? as i32).into()),
            0x8a => match self.counted(1)? {
                bytes if bytes.len() > 8 || bytes.last().is_some_and(|last| *last >= 0x80) => {
                    PickleObject::Other
                }
                bytes => PickleObject::Integer(little_endian(bytes) as i64),
            },
            b'U' | b'C' | 0x8c => PickleObject::Text(self.counted(1)?),
            b'T' | b'B' | b'X' => PickleObject::Text(self.counted(4)?),
            b')' | b']' => PickleObject::Sequence(Vec::new()),
            b'}' => PickleObject::Dictionary(Vec::new()),
            0x85..=0x87 => PickleObject::Sequence(self.pop_last(usize::from(opcode - 0x84))?),
            b't' => PickleObject::Sequence(self.pop_marked()?),
            b'c' => PickleObject::Global(global(self.line()?, self.line()?)?),
            0x93 => match self.pop_last(2)?.iter().map(|id| self.get(*id)).collect::<Vec<_>>()[..] {
                [PickleObject::Text(module), PickleObject::Text(name)] => {
                    PickleObject::Global(global(module, name)?)
                }
                _ => return Err(damaged()),
            },
            // INST names a class and calls it in one step.
            b'i' => return global(self.line()?, self.line()?).and(Err(damaged())),
            b'Q' => PickleObject::Persistent(self.pop()?),
            _ => {
                return Err(PytorchFault::Damaged(format!(
                    "its pickle has opcode {opcode:#04x}, which PyTorch does not write"
                )));
            }
        };
        self.push(object);
        Ok(())
    }

    fn call(&mut self) -> Result<(), PytorchFault> {
        let arguments = self.pop()?;
        let function = self.pop()?;
        match (self.get(function), self.sequence(arguments)?) {
            (PickleObject::Global(Global::OrderedDict), []) => {
                self.push(PickleObject::Dictionary(Vec::new()))
            }
            (PickleObject::Global(Global::Tensor), _) => self.push(PickleObject::Tensor(arguments)),
            (PickleObject::Global(Global::Parameter | Global::Size), &[inner, ..]) => self.stack.push(inner),
            _ => return Err(damaged()),
        }
        Ok(())
    }

    fn extend(&mut self, opcode: u8) -> Result<(), PytorchFault> {
        let more = match opcode {
            b'a' => self.pop_last(1)?,
            b's' => self.pop_last(2)?,
            _ => self.pop_marked()?,
        };
        match (&mut self.objects[*self.stack.last().ok_or_else(damaged)? as usize], opcode) {
            (PickleObject::Sequence(items), b'a' | b'e') => items.extend(more),
            (PickleObject::Dictionary(items), b's' | b'u') if more.len().is_multiple_of(2) => {
                items.extend(more)
            }
            _ => return Err(damaged()),
        }
        Ok(())
    }

    fn remember(&mut self, opcode: u8) -> Result<(), PytorchFault> {
        let key = match opcode {
            b'q' => self.number(1)?,
            b'r' => self.number(4)?,
            _ => self.memo.len() as u64,
        };
        self.memo.insert(key, *self.stack.last().ok_or_else(damaged)?);
        Ok(())
    }

    fn push(&mut self, object: PickleObject<'a>) {
        self.stack.push(self.objects.len() as ObjectId);
        self.objects.push(object);
    }

    fn pop(&mut self) -> Result<ObjectId, PytorchFault> {
        self.stack.pop().ok_or_else(damaged)
    }

    fn pop_last(&mut self, count: usize) -> Result<Vec<ObjectId>, PytorchFault> {
        let first = self.stack.len().checked_sub(count).ok_or_else(damaged)?;
        Ok(self.stack.drain(first..).collect())
    }

    fn pop_marked(&mut self) -> Result<Vec<ObjectId>, PytorchFault> {
        let count = self.marks.pop().and_then(|mark| self.stack.len().checked_sub(mark));
        self.pop_last(count.ok_or_else(damaged)?)
    }

    fn take(&mut self, len: usize) -> Result<&'a [u8], PytorchFault> {
        self.rest.split_off(..len).ok_or(PytorchFault::Cut)
    }

    fn number(&mut self, len: usize) -> Result<u64, PytorchFault> {
        self.take(len).map(little_endian)
    }

    /// Bytes that follow their count, which takes `len` bytes.
    fn counted(&mut self, len: usize) -> Result<&'a [u8], PytorchFault> {
        let count = self.number(len)?;
        self.take(count as usize)
    }

    fn line(&mut self) -> Result<&'a [u8], PytorchFault> {
        let len = self.rest.iter().position(|byte| *byte == b'\n').ok_or(PytorchFault::Cut)?;
        Ok(&self.take(len + 1)?[..len])
    }
}
