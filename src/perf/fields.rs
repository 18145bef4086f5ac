//! Little-endian fields, read in order. Reading past the end gives `None`.

pub struct Fields<'a>(pub &'a [u8]);

impl<'a> Fields<'a> {
    /// The fields that start `offset` bytes in; none if that is past the end.
    #[inline]
    pub fn at(bytes: &'a [u8], offset: usize) -> Self {
        Self(bytes.get(offset..).unwrap_or_default())
    }

    #[inline]
    pub fn take(&mut self, length: u64) -> Option<&'a [u8]> {
        self.0.split_off(..usize::try_from(length).ok()?)
    }

    #[inline]
    fn array<const N: usize>(&mut self) -> Option<[u8; N]> {
        let (first, rest) = self.0.split_first_chunk()?;
        self.0 = rest;
        Some(*first)
    }

    #[inline]
    pub fn u16(&mut self) -> Option<u16> {
        self.array().map(u16::from_le_bytes)
    }

    #[inline]
    pub fn u32(&mut self) -> Option<u32> {
        self.array().map(u32::from_le_bytes)
    }

    #[inline]
    pub fn u64(&mut self) -> Option<u64> {
        self.array().map(u64::from_le_bytes)
    }

    /// The bytes of `count` 64-bit words.
    #[inline]
    pub fn words(&mut self, count: u64) -> Option<&'a [u8]> {
        self.take(count.checked_mul(8)?)
    }

    /// All that is left, as 64-bit words.
    pub fn into_words(mut self) -> impl Iterator<Item = u64> + 'a {
        std::iter::from_fn(move || self.u64())
    }

    /// What is left, up to the first NUL.
    pub fn text(&self) -> &'a [u8] {
        self.0.split(|&byte| byte == 0).next().unwrap_or_default()
    }

    /// A string of the header features: a length, then that many bytes padded with NULs.
    pub fn sized_text(&mut self) -> Option<String> {
        let length = self.u32()?;
        Some(String::from_utf8_lossy(Fields(self.take(length.into())?).text()).into_owned())
    }
}
