//! Joins the processes that `mpirun` or `srun` has started, so that they train together.
//!
//! ```
//! # fn train(_: smolder_layers::ranks::Ranks) -> Result<(), std::io::Error> { Ok(()) }
//! let job = smolder_launcher::Job::join()?;
//! let failure = train(job.ranks()).err().map(|error| error.to_string());
//! job.leave(failure, 1, |message| eprintln!("{message}"));
//! # Ok::<(), smolder_launcher::Error>(())
//! ```

#![forbid(unsafe_code)]

mod launch;
#[cfg(feature = "mpi")]
mod world;

use smolder_layers::ranks::Ranks;

use launch::Launch;
#[cfg(feature = "mpi")]
use world::World;

/// Why a process cannot take its place in a job.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The feature `mpi` is off.
    #[error(
        "this is one of several processes ({launch}), and was built without MPI: build it with `--features mpi`, or start one process"
    )]
    NoMpi {
        /// The variable that shows the launch, with its value.
        launch: String,
    },
    /// The launcher and the library are of different MPIs.
    #[error(
        "this is one of several processes ({launch}), but MPI connects {connected}: start them with the launcher of the MPI that it was built with"
    )]
    Apart {
        /// The variable that shows the launch, with its value.
        launch: String,
        /// The processes that MPI knows of.
        connected: usize,
    },
    /// MPI cannot be used.
    #[error("MPI has been started before, or does not allow threads")]
    Unusable,
}

/// This process's part in a job. Dropping it without [`leave`](Self::leave), as a panic does, ends
/// all the job's processes.
pub struct Job(Option<World>);

impl Job {
    /// Connects to the other processes, if a launcher has started this one. Otherwise it is alone,
    /// and MPI is not started.
    pub fn join() -> Result<Self, Error> {
        let launch = Launch::find(|name| std::env::var(name).ok());
        launch.map_or(Ok(None), World::join).map(Self)
    }

    /// What a step is set up with.
    pub fn ranks(&self) -> Ranks {
        self.0.as_ref().map(World::ranks).unwrap_or_default()
    }

    /// Ends this process's part, with the message of its `failure`, if it has one.
    ///
    /// If all ranks come here, rank 0 `report`s each different message once, and it returns. If a
    /// rank fails and others do not follow within seconds, they are waiting for it: it then reports
    /// its own message, and ends all processes with this exit `status`.
    pub fn leave(self, failure: Option<String>, status: u8, report: impl FnMut(String)) {
        match self.0 {
            Some(world) => world.leave(failure, status, report),
            None => failure.into_iter().for_each(report),
        }
    }
}

/// Without MPI there is none.
#[cfg(not(feature = "mpi"))]
enum World {}

#[cfg(not(feature = "mpi"))]
impl World {
    fn join(launch: Launch) -> Result<Option<Self>, Error> {
        match launch.processes {
            Some(1) => Ok(None),
            _ => Err(Error::NoMpi {
                launch: launch.evidence,
            }),
        }
    }

    fn ranks(&self) -> Ranks {
        match *self {}
    }

    fn leave(self, _: Option<String>, _: u8, _: impl FnMut(String)) {
        match self {}
    }
}

#[cfg(all(test, not(feature = "mpi")))]
mod tests {
    use super::*;

    #[test]
    fn without_mpi_one_of_several_processes_is_refused() {
        let join = |count: &str| {
            let variable = |name: &str| (name == "PMI_SIZE").then(|| count.to_owned());
            World::join(Launch::find(variable).unwrap())
        };
        assert!(matches!(join("1"), Ok(None)));
        let message = join("8").err().unwrap().to_string();
        assert!(message.contains("PMI_SIZE=8") && message.contains("--features mpi"));
    }
}
