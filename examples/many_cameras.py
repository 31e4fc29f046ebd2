"""Track many cameras on one connection. Packets are not re-encoded, and sessions share batches.

siamfast serve &
python examples/many_cameras.py door.mp4 40,60,120,240 rtsp://yard/live 300,80,380,200
"""

import argparse
import asyncio

from siamfast_client import AsyncClient, SiamFastError


async def track_camera(client: AsyncClient, camera_number: int, source: str, box: str) -> None:
    boxes = [[float(value) for value in box.split(",")]]
    try:
        async with client.session(drop_late="://" in source) as session:
            async for result in session.track_video(source, boxes):
                print(
                    f"camera {camera_number}",
                    result.frame_id,
                    result.error or result.boxes.round().tolist(),
                )
    except SiamFastError as error:
        print(f"camera {camera_number} stopped: {error}")


async def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description="Track one object in each of many videos.")
    parser.add_argument("cameras", nargs="+", metavar="SOURCE X0,Y0,X1,Y1")
    parser.add_argument("--server", default="localhost:50051")
    args = parser.parse_args(argv)
    if len(args.cameras) % 2:
        parser.error("each source must be followed by one box")

    cameras = zip(args.cameras[::2], args.cameras[1::2], strict=True)
    async with AsyncClient(args.server) as client, asyncio.TaskGroup() as tasks:
        for camera_number, (source, box) in enumerate(cameras, 1):
            tasks.create_task(track_camera(client, camera_number, source, box))


if __name__ == "__main__":
    asyncio.run(main())
