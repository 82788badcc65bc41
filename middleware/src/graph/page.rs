//! Pagination of lists.

use super::Error;

const LARGEST_LIMIT: u32 = 200;
const LARGEST_OFFSET: u32 = 1_000_000;

/// Which part of a list to return. The default is the first 50 items.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Page {
    limit: u32,
    offset: u32,
}

/// A part of a list.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Paged<T> {
    /// The items on this page.
    pub items: Vec<T>,
    /// The offset of the next page, unless this is the last.
    pub next_offset: Option<u32>,
}

impl Page {
    /// Selects up to `limit` items, after skipping `offset`. The defaults are 50 and 0.
    ///
    /// # Errors
    ///
    /// Fails unless `limit` is between 1 and 200, and `offset` is at most a million.
    pub fn new(limit: Option<u32>, offset: Option<u32>) -> Result<Self, Error> {
        let page = Self {
            limit: limit.unwrap_or(Self::default().limit),
            offset: offset.unwrap_or(0),
        };
        if !(1..=LARGEST_LIMIT).contains(&page.limit) || page.offset > LARGEST_OFFSET {
            let fix = format!(
                "give a limit of 1 to {LARGEST_LIMIT} and an offset of at most {LARGEST_OFFSET}"
            );
            return Err(Error::Invalid(format!("the page is out of range: {fix}")));
        }
        Ok(page)
    }

    /// Returns how many items must be read from the start of the list to fill this page, and to
    /// tell whether another follows.
    pub(super) fn reach(self) -> u32 {
        self.offset + self.limit + 1
    }

    /// Takes this page out of the whole `list`.
    pub(super) fn cut<T, E>(self, list: impl Iterator<Item = Result<T, E>>) -> Result<Paged<T>, E> {
        let mut items = Vec::new();
        for (at, item) in (0..).zip(list) {
            let item = item?;
            if at == self.offset + self.limit {
                return Ok(Paged {
                    items,
                    next_offset: Some(at),
                });
            }
            if at >= self.offset {
                items.push(item);
            }
        }
        Ok(Paged {
            items,
            next_offset: None,
        })
    }
}

impl Default for Page {
    fn default() -> Self {
        Self {
            limit: 50,
            offset: 0,
        }
    }
}
