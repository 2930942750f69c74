//! Streams, events and graphs.

use super::Out;
use crate::card::Handle;
use crate::driver::current;
use crate::status::Error;
use crate::work::Stream;

export! {
    fn cuStreamCreate(stream: Out<Handle>, _flags: u32) {
        stream.set(current()?.streams.add(Stream::default()))
    }

    fn cuStreamDestroy_v2(stream: Handle) {
        let mut card = current()?;
        card.flush(stream)?;
        card.streams.remove(stream).map(drop)
    }

    fn cuStreamSynchronize(stream: Handle) {
        current()?.finish(stream)
    }

    fn cuStreamQuery(stream: Handle) {
        let mut card = current()?;
        if card.hung { Err(Error::NOT_READY) } else { card.finish(stream) }
    }

    fn cuEventCreate(event: Out<Handle>, _flags: u32) {
        event.set(current()?.events.add(None))
    }

    fn cuEventDestroy_v2(event: Handle) {
        current()?.events.remove(event).map(drop)
    }

    fn cuEventRecord(event: Handle, stream: Handle) {
        current()?.events.get(event).map(|recorded| *recorded = Some(stream))
    }

    fn cuEventSynchronize(event: Handle) {
        let mut card = current()?;
        card.events.get(event)?.map_or(Ok(()), |stream| card.finish(stream))
    }

    fn cuStreamWaitEvent(_stream: Handle, event: Handle, _flags: u32) {
        let mut card = current()?;
        card.events.get(event)?.map_or(Ok(()), |stream| card.flush(stream))
    }

    fn cuStreamBeginCapture_v2(stream: Handle, _mode: u32) {
        let mut card = current()?;
        card.streams.get(stream)?.capture.replace(Vec::new()).map_or(Ok(()), |_| Err(Error::ILLEGAL_STATE))
    }

    fn cuStreamEndCapture(stream: Handle, graph: Out<Handle>) {
        let mut card = current()?;
        let captured = card.streams.get(stream)?.capture.take().ok_or(Error::ILLEGAL_STATE)?;
        graph.set(card.graphs.add(captured.into()))
    }

    fn cuGraphInstantiateWithFlags(executable: Out<Handle>, graph: Handle, _flags: u64) {
        let mut card = current()?;
        let nodes = card.graphs.get(graph)?.clone();
        executable.set(card.graphs.add(nodes))
    }

    fn cuGraphUpload(executable: Handle, _stream: Handle) {
        current()?.graphs.get(executable).map(drop)
    }

    fn cuGraphLaunch(executable: Handle, stream: Handle) {
        let mut card = current()?;
        let nodes = card.graphs.get(executable)?.clone();
        card.flush(stream)?;
        card.gpu.synchronise();
        nodes.iter().try_for_each(|work| card.execute(work))?;
        card.gpu.synchronise();
        Ok(())
    }

    fn cuGraphDestroy(graph: Handle) {
        current()?.graphs.remove(graph).map(drop)
    }

    fn cuGraphExecDestroy(executable: Handle) {
        current()?.graphs.remove(executable).map(drop)
    }
}
