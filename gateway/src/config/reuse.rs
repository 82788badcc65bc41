//! Keeping long-lived parts, such as connection pools and caches, across a reload.
//!
//! A part is built from a settings struct, and that struct is the key under which the next reload finds it. The
//! constructor is a plain function of the settings, so it cannot depend on anything that the key leaves out.

use std::ops::Deref;
use std::sync::Arc;

use http::Extensions;

/// A part that reloads may keep. Two are equal only if they are the same part, so one part can be among the
/// settings of another.
pub struct Reused<T>(Arc<T>);

/// The parts of the configuration that is being built, and those of the one that it replaces.
#[derive(Default)]
pub struct Parts {
    /// One [`Entries`] for each type of part.
    current: Extensions,
    previous: Extensions,
}

/// The parts of type `T`, each with the settings that it was built from.
struct Entries<S, T>(Vec<(Arc<S>, Reused<T>)>);

/// A value noted by [`Parts::succeed`]. The wrapper keeps these apart from the entries of [`Parts::reuse`].
struct Noted<T>(T);

impl<T: Clone> Reused<T> {
    /// Returns a clone of the part.
    pub fn get(&self) -> T {
        T::clone(&self.0)
    }
}

impl Parts {
    /// Returns the part that this build or the previous one made from equal `settings`, or else builds it.
    ///
    /// Settings hold the contents of files and not their paths, so that a changed file makes a new part.
    ///
    /// # Errors
    ///
    /// Returns the error of `build`.
    pub fn reuse<S, T, E>(
        &mut self,
        settings: S,
        build: fn(&S) -> Result<T, E>,
    ) -> Result<Reused<T>, E>
    where
        S: PartialEq + Send + Sync + 'static,
        T: Send + Sync + 'static,
    {
        if let Some(part) = find(&self.current, &settings) {
            return Ok(part);
        }
        let part = match find(&self.previous, &settings) {
            Some(part) => part,
            None => Reused(Arc::new(build(&settings)?)),
        };
        self.insert(settings, part.clone());
        Ok(part)
    }

    /// Works as [`reuse`](Self::reuse), for a constructor that cannot fail.
    pub fn keep<S, T>(&mut self, settings: S, build: fn(&S) -> T) -> Reused<T>
    where
        S: PartialEq + Send + Sync + 'static,
        T: Send + Sync + 'static,
    {
        if let Some(part) = find(&self.current, &settings) {
            return part;
        }
        let part =
            find(&self.previous, &settings).unwrap_or_else(|| Reused(Arc::new(build(&settings))));
        self.insert(settings, part.clone());
        part
    }

    /// Notes `value` under `key` for the next build, and returns what the previous build noted there. A new part
    /// can then take over the old one's cache. Only the first call with a key in each build returns anything.
    pub fn succeed<K, T>(&mut self, key: K, value: T) -> Option<T>
    where
        K: PartialEq + Send + Sync + 'static,
        T: Clone + Send + Sync + 'static,
    {
        if find::<K, Noted<T>>(&self.current, &key).is_some() {
            return None;
        }
        let earlier = find::<K, Noted<T>>(&self.previous, &key);
        self.insert(key, Reused(Arc::new(Noted(value))));
        let earlier = earlier?;
        let Noted(earlier) = &*earlier;
        Some(earlier.clone())
    }

    /// Offers this build the parts of the build `earlier`.
    pub fn inherit(&mut self, earlier: &Self) {
        self.previous = earlier.current.clone();
    }

    /// Drops the parts of the previous build, so that the connections and tasks of those that were not kept end.
    pub fn drop_inherited(&mut self) {
        self.previous.clear();
    }

    fn insert<S, T>(&mut self, settings: S, part: Reused<T>)
    where
        S: Send + Sync + 'static,
        T: Send + Sync + 'static,
    {
        let entries = self.current.get_or_insert_with(|| Entries(Vec::new()));
        entries.0.push((Arc::new(settings), part));
    }
}

fn find<S, T>(parts: &Extensions, settings: &S) -> Option<Reused<T>>
where
    S: PartialEq + Send + Sync + 'static,
    T: Send + Sync + 'static,
{
    let Entries(entries) = parts.get::<Entries<S, T>>()?;
    let (_, part) = entries.iter().find(|(known, _)| **known == *settings)?;
    Some(part.clone())
}

impl<T> Deref for Reused<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.0
    }
}

impl<T> Clone for Reused<T> {
    fn clone(&self) -> Self {
        Self(Arc::clone(&self.0))
    }
}

impl<T> PartialEq for Reused<T> {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

impl<S, T> Clone for Entries<S, T> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn successor(earlier: &Parts) -> Parts {
        let mut parts = Parts::default();
        parts.inherit(earlier);
        parts
    }

    #[test]
    fn a_part_is_kept_exactly_while_its_settings_are_equal() {
        let mut first = Parts::default();
        let part = first.keep(1, u32::to_string);
        assert!(first.keep(1, u32::to_string) == part);

        let mut second = successor(&first);
        assert!(second.keep(1, u32::to_string) == part);
        assert_eq!(*second.keep(2, u32::to_string), "2");
    }

    #[test]
    fn a_part_that_a_build_does_not_ask_for_is_dropped() {
        let mut first = Parts::default();
        let part = Arc::downgrade(&first.keep(1, u32::to_string).0);
        let mut second = successor(&first);
        drop(first);
        assert!(part.upgrade().is_some());
        second.drop_inherited();
        assert!(part.upgrade().is_none());
    }

    #[test]
    fn a_predecessor_is_handed_over_once() {
        let mut first = Parts::default();
        assert_eq!(first.succeed("key", 1), None);
        let mut second = successor(&first);
        assert_eq!(second.succeed("other", 2), None);
        assert_eq!(second.succeed("key", 2), Some(1));
        assert_eq!(second.succeed("key", 3), None);
    }
}
