"""`PageService`: see page.proto."""

from marl.v1 import page_pb2 as pb
from marl.v1.page_pb2_grpc import PageServiceServicer
from marl_server.rpc.interceptor import Context
from marl_server.state import ServerState


class PageService(PageServiceServicer):
    def __init__(self, state: ServerState) -> None:
        self._state = state

    async def Annotate(self, request: pb.AnnotateRequest, context: Context) -> pb.AnnotateResponse:
        self._state.on_annotation(request)
        return pb.AnnotateResponse()
