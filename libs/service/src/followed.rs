//! Values that are read from files, and read again when those change.
//!
//! One thread looks at all such files, so a slow disk holds up no user of a value. It takes a change
//! only when two looks in a row find the same, because the files may still be being written.

use std::collections::BTreeMap;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::sync::{Arc, Once};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::watch;

const LOOK_INTERVAL: Duration = Duration::from_millis(200);

/// The last good value of some files.
pub type Followed<T> = watch::Receiver<Arc<T>>;

/// Returns false once nobody has the value.
type Look = Box<dyn FnMut() -> bool + Send>;

type Stamps = Vec<Option<(u64, u64, i64, i64)>>;

static NEW_LOOKS: Mutex<Vec<Look>> = Mutex::new(Vec::new());
/// The state in which some files were last warned of. Several values can follow the same files.
static REFUSED: Mutex<BTreeMap<Vec<PathBuf>, Stamps>> = Mutex::new(BTreeMap::new());

/// Fails if `read` does now. When it fails later, the value stays as it was.
pub fn follow<T: Send + Sync + 'static>(
    files: Vec<PathBuf>,
    read: impl Fn() -> anyhow::Result<T> + Send + 'static,
) -> anyhow::Result<Followed<T>> {
    static THREAD: Once = Once::new();
    let (followed, look) = start(files, read)?;
    NEW_LOOKS.lock().push(look);
    THREAD.call_once(|| drop(std::thread::spawn(keep_looking)));
    Ok(followed)
}

fn keep_looking() {
    let mut looks = Vec::new();
    loop {
        std::thread::sleep(LOOK_INTERVAL);
        looks.append(&mut NEW_LOOKS.lock());
        looks.retain_mut(|look| look());
    }
}

fn start<T: Send + Sync + 'static>(
    files: Vec<PathBuf>,
    read: impl Fn() -> anyhow::Result<T> + Send + 'static,
) -> anyhow::Result<(Followed<T>, Look)> {
    let first = stamps(&files);
    let (value, followed) = watch::channel(Arc::new(read()?));
    // Times of files are coarse, so a stamp vouches for the contents only once it has lasted.
    let (mut seen, mut taken) = (first.clone(), None);
    let look = move || {
        if value.is_closed() {
            return false;
        }
        let now = stamps(&files);
        if std::mem::replace(&mut seen, now.clone()) != now || taken.as_ref() == Some(&now) {
            return true;
        }
        // A failure is tried again, because it may be for want of a descriptor.
        match read() {
            _ if stamps(&files) != now => {}
            Ok(new) => {
                value.send_replace(Arc::new(new));
                if now != first {
                    tracing::info!("has read {} again", files[0].display());
                }
                taken = Some(now);
            }
            Err(_) if REFUSED.lock().insert(files.clone(), now.clone()) == Some(now) => {}
            Err(error) => tracing::warn!("keeping what it read before: {error:#}"),
        }
        true
    };
    Ok((followed, Box::new(look)))
}

fn stamps(files: &[PathBuf]) -> Stamps {
    let stamp = |it: std::fs::Metadata| (it.ino(), it.len(), it.ctime(), it.ctime_nsec());
    files.iter().map(|file| file.metadata().ok().map(stamp)).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_good_file_that_has_come_to_rest_is_taken() {
        let dir = tempfile::tempdir().unwrap();
        let (file, path) = (dir.path().join("number"), dir.path().join("number"));
        std::fs::write(&file, "1").unwrap();
        let read = move || Ok(std::fs::read_to_string(&path)?.parse::<u32>()?);
        let (number, mut look) = start(vec![file.clone()], read).unwrap();
        let mut after = |text: &str, looks: usize| {
            std::fs::write(&file, text).unwrap();
            assert!((0..looks).all(|_| look()));
            **number.borrow()
        };
        assert_eq!([after("23", 1), after("234", 1), after("2345", 2)], [1, 1, 2345]);
        assert_eq!([after("", 3), after("six", 3), after("7", 2)], [2345, 2345, 7]);
        drop(number);
        assert!(!look());
    }
}
